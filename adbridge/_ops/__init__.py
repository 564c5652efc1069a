"""`Op`: how one is declared, how a user's arguments become a call, and how calls are saved."""
