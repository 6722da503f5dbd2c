"""The log as of one date, with ids turned into dense indices."""
