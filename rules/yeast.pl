% Rules among the gene functions of the yeast data set (Elisseeff and Weston, 2001).
% Mined from 2,417 rows by the paper's method: rules with no exception and support 2 or more.
% Each member of an exclusive set has support 2 or more.

% Rules, one a line. Delete, change or add any, then run: entail-logic check
% A hard rule has no number before it. Labels that break it are ruled out.
% A soft rule starts with its strength: 0.8 cuts the odds of breaking it by 80%. That is not how
% often it holds, which its comment says. A leak is an extra input for "none of these labels".
% The blank lines let git merge your edits with someone else's.

implies("Class13", "Class12").              % Class13: 1,799 of 1,799 rows have Class12

implies("Class14", "Class3").               % Class14: 34 of 34 rows have Class3

implies("Class14", "Class4").               % Class14: 34 of 34 rows have Class4

exclusive(["Class10", "Class14"]).          % 287 of 287 rows with any of these have just one

exclusive(["Class11", "Class14"]).          % 323 of 323 rows with any of these have just one

% The labels, in order, with one example row. Your own rows take its place.
% To change their order, edit column_order, further down.
0.315267::label("Class1").
0.429458::label("Class2").
0.406703::label("Class3").
0.35664::label("Class4").
0.298717::label("Class5").
0.247::label("Class6").
0.177079::label("Class7").
0.198593::label("Class8").
0.073645::label("Class9").
0.104675::label("Class10").
0.11957::label("Class11").
0.751345::label("Class12").
0.744311::label("Class13").
0.014067::label("Class14").

% Leaks: a head without its antecedents, or none of an exclusive set.
% Each applies while the rules that it names are there and hard.
0.00703351::leak("Class12", ["Class13"]).
0.392635::leak("Class3", ["Class14"]).
0.342573::leak("Class4", ["Class14"]).
0.881258::none_of(["Class10", "Class14"]).
0.866363::none_of(["Class11", "Class14"]).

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
column_order(1, ["Class1", "Class2", "Class3", "Class4", "Class5", "Class6", "Class7", "Class8", "Class9", "Class10", "Class11", "Class12", "Class13", "Class14", ["leak","Class12",["Class13"]], ["leak","Class3",["Class14"]], ["leak","Class4",["Class14"]], ["none_of",["Class10","Class14"]], ["none_of",["Class11","Class14"]]]).
mining_note(1, "Rules among the gene functions of the yeast data set (Elisseeff and Weston, 2001).").
mining_note(2, "Mined from 2,417 rows by the paper's method: rules with no exception and support 2 or more.").
mining_note(3, "Each member of an exclusive set has support 2 or more.").
mined_rule(["exclusive",["Class10","Class14"]], ["support", 287]).
mined_rule(["exclusive",["Class11","Class14"]], ["support", 323]).
mined_rule(["implies","Class13","Class12"], ["support", 1799]).
mined_rule(["implies","Class14","Class3"], ["support", 34]).
mined_rule(["implies","Class14","Class4"], ["support", 34]).
mined_rule(["leak","Class12",["Class13"]], []).
mined_rule(["leak","Class3",["Class14"]], []).
mined_rule(["leak","Class4",["Class14"]], []).
mined_rule(["none_of",["Class10","Class14"]], []).
mined_rule(["none_of",["Class11","Class14"]], []).
written_lines(["080026fd", "17ea4b12", "3a7d2119", "3a9c7b08", "4121c8a7", "4257d665", "4758afc6"]).
written_lines(["7b22637f", "7bd343e1", "7f60547c", "8230a0b2", "83b313be", "a469eb8e", "b6f40bef"]).
written_lines(["c511cef7", "cb71622a", "d1728987", "e242047a", "fb668d03"]).

file_digest("7c616b71ad9b0d8d").
