"""What rules mean: relations, the gates that they lower to, and hierarchies."""
