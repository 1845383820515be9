"""The networks that segment cells. `registry` lists them."""
