"""What the user has labelled: objects, known background, and the rest."""
