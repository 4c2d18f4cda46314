"""The networks and their losses, as plain modules. A folder for each family."""
