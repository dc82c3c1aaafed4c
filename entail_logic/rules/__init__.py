"""`Rules`, and the ways to construct, load, save and update them."""
