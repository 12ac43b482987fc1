"""`dplib erase`: remove units from every file of a workspace that holds their records."""
