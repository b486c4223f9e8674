"""What every layer uses: errors, element types, limits, options and users' files."""
