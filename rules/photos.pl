% What a photographer knows about the tags in examples/data. No prelude is needed.

exactly_one(["indoor", "outdoor"]).
exclusive(["sunset", "night"]).
never(["river", "sea"]).

kind_of("river", "water").
kind_of("sea", "water").
seen_only_with("beach", "sea").
seen_only_with("sunset", "sky").
seen_only_with("sky", "outdoor").
seen_only_with("water", "outdoor").
implies(X, Y) :- kind_of(X, Y).
implies(X, Y) :- seen_only_with(X, Y).

% Any other constraint: say what must not happen. This one is soft.
0.5::broken(empty_beach_at_night) :- label("beach"), label("night"), \+label("person").
