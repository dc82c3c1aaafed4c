"""The scales, biases and strengths with which a circuit gives the marginals that are wanted."""
