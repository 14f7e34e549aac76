# For a model that brings its own backbone. Only the freezing can be set.
kind: builtin
