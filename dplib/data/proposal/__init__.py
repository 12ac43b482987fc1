"""What every kind uses to propose its keys for `dplib init`: the draft, questions and votes."""
