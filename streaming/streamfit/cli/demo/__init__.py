"""`streamfit demo`, with its data and the template that it leaves behind."""
