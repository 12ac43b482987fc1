"""All that the guarantee rests on. It imports no other part of dplib but `errors`."""
