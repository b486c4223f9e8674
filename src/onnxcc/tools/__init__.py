"""The work behind the commands: exporting, quantizing, reporting, editing and reading data."""
