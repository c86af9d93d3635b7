"""How a table is fitted when the user chooses nothing. See docs/explanations/automatic.md."""
