"""From a dataset to a recipe: its statistics, the rules, and the plan that they give."""
