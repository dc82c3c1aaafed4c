% One rule of most kinds, for the labels of toy.pl. Load the two files together:
%   entail-logic check rules/toy.pl rules/toy_extras.pl
% The checker points out a side effect: C can no longer be false.

exactly_one(["B", "E", "F"]).
implies("E", "C").
never(["A", "D"]).
never(["D", "E", no("B")]).
at_least_one(["C", "F"]).

% A table, and a rule for each of its rows.
is_a("F", "D").
is_a("A", "C").
implies(Child, Parent) :- is_a(Child, Parent).

% Soft rules. Breaking the first leaves a label set a tenth of its weight.
0.9::implies("B", "D").
0.8::at_most(2, S) :- all_labels(S).
