"""From a recipe to a running engine: placement, tuning, and the loading of drafts and heads."""
