"""What the commands find out about a model: its shapes, its cost, its results and its speed."""
