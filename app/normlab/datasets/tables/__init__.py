"""Tables: `layout` finds the cells in text, `store` holds them, `columns` and `classes` read them."""
