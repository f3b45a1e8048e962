"""JSON Schemas: the part that a mask enforces, and the check of all of it."""
