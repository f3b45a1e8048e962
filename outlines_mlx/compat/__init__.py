"""What it takes to live beside Outlines, mlx-lm and the operating system."""
