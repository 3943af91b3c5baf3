"""`cbm report`: one web page about a model, with its template, its scripts and the data for each section."""
