"""What to ask the loop next. Generating, ranking, scoring and searching are a policy each."""
