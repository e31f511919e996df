"""Values from the worths of coalitions, for games that have no closed form."""
