"""Recording what an engine did, in a form that replays without the model."""
