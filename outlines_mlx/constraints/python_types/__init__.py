"""Python types and the terms of Outlines: their text, and the value of that text."""
