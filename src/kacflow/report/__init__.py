"""A run's result for people to read: its picture, its HTML report and its words."""
