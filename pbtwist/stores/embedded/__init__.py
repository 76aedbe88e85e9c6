"""The default store, which keeps its rows in the data folder."""
