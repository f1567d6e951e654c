"""What a saved defence needs in order to answer."""
