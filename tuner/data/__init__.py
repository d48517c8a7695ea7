"""Read rows, bring them to one form and tokenise them."""
