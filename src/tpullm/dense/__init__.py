"""The model as a pure, differentiable function of its weights."""
