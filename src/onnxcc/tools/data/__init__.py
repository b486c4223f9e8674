"""Arrays, data files and images as users have them, made into a model's feeds."""
