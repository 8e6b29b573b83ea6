"""The fields of a text request, in the form that every dialect is translated to."""
