"""Budgets, the charges against them, and the models that those paid for."""
