"""The examples that a model learns from, and the step that it takes on them."""
