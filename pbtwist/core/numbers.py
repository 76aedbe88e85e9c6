"""Says which text is a number. Python, Arrow and DuckDB all read these patterns alike, and match the whole text."""

WHOLE_TEXT = r" *[-+]?[0-9]{1,20} *"
NUMBER_TEXT = r" *[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})? *"
