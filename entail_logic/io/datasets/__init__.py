"""Files of labels, and the features beside them."""
