"""Any corpus of speech, AN4 and Fuel's files, and what TIMIT shares with them."""
