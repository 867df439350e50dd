"""From a schema, a pattern or a grammar to the tokens that it permits."""
