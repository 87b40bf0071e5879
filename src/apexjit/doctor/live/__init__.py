"""Examine a real environment: `environment.survey` finds what is there, `checks` judges it."""
