"""shap's interface."""
