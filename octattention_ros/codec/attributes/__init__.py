"""Normative: attributes (the fields other than x, y and z), predicted from decoded geometry."""
