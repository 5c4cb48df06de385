"""Using a trained model: prediction, pseudo-label export and model export."""
