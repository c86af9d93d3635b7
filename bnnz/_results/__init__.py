"""What a run gives back: results, predictions, scores and exports."""
