"""The games of models whose columns are made from several players each."""
