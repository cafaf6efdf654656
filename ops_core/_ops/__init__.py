"""The public ops. Each takes a back end first, which a front end supplies."""
