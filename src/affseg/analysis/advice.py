from affseg.analysis.reviewing.advice import places_to_label  # noqa: F401
