"""How a table is fitted when the user chooses nothing. docs/tables.md describes the method."""
