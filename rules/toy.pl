% The toy example of "Discovering and Exploiting Entailment Relationships in Multi-Label Learning":
% the rules of its Table 1, and the row of its Table 2.

% Rules, one a line. Delete, change or add any, then run: entail-logic check
% A hard rule has no number before it. Labels that break it are ruled out.
% A soft rule starts with its strength: 0.8 cuts the odds of breaking it by 80%. That is not how
% often it holds, which its comment says. A leak is an extra input for "none of these labels".
% The blank lines let git merge your edits with someone else's.

implies("A", "B").                          % A: 3 of 3 rows have B

implies("B", "C").                          % B: 5 of 5 rows have C

implies("D", "C").                          % D: 3 of 3 rows have C

exclusive(["A", "E", "F"]).                 % 9 of 9 rows with any of these have just one

% The labels, in order, with one example row. Your own rows take its place.
% To change their order, edit column_order, further down.
0.4::label("A").
0.25::label("B").
0.2::label("C").
0.6::label("D").
0.85::label("E").
0.3::label("F").

% Leaks: a head without its antecedents, or none of an exclusive set.
% Each applies while the rules that it names are there and hard.
0.35::leak("B", ["A"]).
0.01::leak("C", ["B", "D"]).
0.3::none_of(["A", "E", "F"]).

% Prelude, format 3. Do not edit.
% What breaks an implication, and its leak.
broken(implies(A,B)) :- implies(A,B), has(A), \+has(B).
broken(leak(H,S)) :- leak(H,S), all_imply(S,H), \+has(H).
broken(leak(H,S)) :- clause(leak(H,S),true), all_imply(S,H), has(H), \+some(S), \+leak(H,S).
% What breaks an exclusive set, and its leak.
broken(exclusive(S)) :- exclusive(S), more_than(1,S).
broken(none_of(S)) :- none_of(S), hard(exclusive(S)), some(S).
broken(none_of(S)) :- clause(none_of(S),true), hard(exclusive(S)), \+some(S), \+none_of(S).
% What breaks each other relation.
broken(excludes(A,S)) :- excludes(A,S), has(A), some(S).
broken(exactly_one(S)) :- exactly_one(S), (more_than(1,S); \+some(S)).
broken(at_least_one(S)) :- at_least_one(S), \+some(S).
broken(never(S)) :- never(S), every(S).
broken(at_most(K,S)) :- at_most(K,S), more_than(K,S).
broken(at_least(K,S)) :- at_least(K,S), K > 0, is(J,K-1), \+more_than(J,S).
% Conditions, which your own broken/1 rules can use too.
has(L) :- label(L).
has(no(L)) :- \+has(L).
has(L) :- L \= no(_), \+is_declared_label(L), error('unknown label ', L).
some([L|T]) :- has(L); some(T).
every([]).
every([L|T]) :- has(L), every(T).
more_than(0,S) :- some(S).
more_than(K,[L|T]) :- K > 0, is(J,K-1), (has(L), more_than(J,T); more_than(K,T)).
hard(R) :- subquery(R,P), P >= 1.
all_imply([],_).
all_imply([A|T],H) :- hard(implies(A,H)), all_imply(T,H).
% The labels. Unlike possible/1, clause/2 also finds those that a sample has made false.
all_labels(S) :- findall(L, (clause(label(L),true); undeclared_label(L)), S).
is_declared_label(L) :- possible(label(L)).
is_declared_label(L) :- \+possible(label(L)), (clause(label(L),true); undeclared_label(L)).
0.5::label(L) :- undeclared_label(L).
% The number of labels in a row, and taxonomies.
P::at_most(K,S) :- labels_per_row(F,W), size_step(F,W,K,A,B), A > B, is(P,1-B/A), all_labels(S).
P::at_least(K,S) :- labels_per_row(F,W), size_step(F,W,J,A,B), A < B, is(P,1-A/B), is(K,J+1), all_labels(S).
size_step(K,[A,B|_],K,A,B).
size_step(F,[_|W],K,A,B) :- is(G,F+1), size_step(G,W,K,A,B).
  implies(A,B) :- taxonomy_link(A,B).
% Define every predicate, also where the file states none of its facts.
  implies(_,_) :- fail.
  excludes(_,_) :- fail.
  exclusive(_) :- fail.
  exactly_one(_) :- fail.
  at_least_one(_) :- fail.
  never(_) :- fail.
  at_most(_,_) :- fail.
  at_least(_,_) :- fail.
  leak(_,_) :- fail.
  none_of(_) :- fail.
  labels_per_row(_,_) :- fail.
  undeclared_label(_) :- fail.
  taxonomy_link(_,_) :- fail.
% Condition on no rule being broken, and ask for every label.
inconsistent :- broken(_).
evidence(inconsistent, false).
query(label(_)).

% A record of what was written above, so that your edits can be followed. Keep it.
file_format(3).
column_order(1, ["A", "B", "C", "D", "E", "F", ["leak","B",["A"]], ["leak","C",["B","D"]], ["none_of",["A","E","F"]]]).
mining_note(1, "The toy example of \u0022Discovering and Exploiting Entailment Relationships in Multi-Label Learning\u0022: the rules of its Table 1, and the row of its Table 2.").
mined_rule(["exclusive",["A","E","F"]], ["support", 9]).
mined_rule(["implies","A","B"], ["support", 3]).
mined_rule(["implies","B","C"], ["support", 5]).
mined_rule(["implies","D","C"], ["support", 3]).
mined_rule(["leak","B",["A"]], []).
mined_rule(["leak","C",["B","D"]], []).
mined_rule(["none_of",["A","E","F"]], []).
written_lines(["1b3b388e", "4651da08", "49f0bbb3", "4d4c71df", "4f1599e7", "b5cddc48", "b7fab24c"]).
written_lines(["cd8b0c11", "e321aaf7"]).

file_digest("487ae3da2505f63b").
