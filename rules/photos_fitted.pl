% Mined from 400 rows: rules with no exception that should hold on new rows too.
% The weights were fitted on 400 rows of held-out scores.

% Rules, one a line. Delete, change or add any, then run: entail-logic check
% A hard rule has no number before it. Labels that break it are ruled out.
% A soft rule starts with its strength: 0.8 cuts the odds of breaking it by 80%. That is not how
% often it holds, which its comment says. A leak is an extra input for "none of these labels".
% The blank lines let git merge your edits with someone else's.

% ---- About "outdoor" ----
exactly_one(["indoor", "outdoor"]).         % 400 of 400 rows have exactly one of these

implies("sky", "outdoor").                  % sky: 170 of 170 rows have outdoor

implies("water", "outdoor").                % water: 147 of 147 rows have outdoor

% ---- About "water" ----
exclusive(["river", "sea"]).                % 122 of 122 rows with any of these have just one

implies("sea", "water").                    % sea: 67 of 67 rows have water

implies("river", "water").                  % river: 55 of 55 rows have water

% ---- About "sunset" ----
exclusive(["sunset", "night"]).             % 113 of 113 rows with any of these have just one

% ---- About "sky" ----
implies("sunset", "sky").                   % sunset: 45 of 45 rows have sky

% ---- About "sea" ----
implies("beach", "sea").                    % beach: 38 of 38 rows have sea

% ---- About "indoor" ----
0.5766::implies("indoor", "person").        % indoor: 87 of 139 rows (62%) have person

% ---- The number of labels in a row: a higher weight favours that number ----
labels_per_row(1, [0.325, 0.372, 0.417, 0.458, 0.661, 0.243, 1.0]).  % from 1 or fewer to 7 or more labels

% The labels, in order, with one example row. Your own rows take its place.
% To change their order, edit column_order, further down.
0.3475::label("indoor").
0.6525::label("outdoor").
0.3675::label("water").
0.1375::label("river").
0.1675::label("sea").
0.095::label("beach").
0.425::label("sky").
0.1125::label("sunset").
0.17::label("night").
0.44::label("person").

% Fitted weights. They follow your edits to the rules, so leave them as they are.
fit_contents(["fitted_mix", 1, "calibration", 10, "fitted_threshold", 10, "fitted_absent", 10, "fitted_for", 16, "column_order", 1]).
fitted_mix(1.0, "scores").
calibration("indoor", 0.8294, 1.7718).
calibration("outdoor", 1.0573, -1.1401).
calibration("water", 0.9284, -0.8839).
calibration("river", 1.0464, 2.2048).
calibration("sea", 1.0211, 1.7143).
calibration("beach", 1.0436, 2.6518).
calibration("sky", 0.9272, 0.4927).
calibration("sunset", 1.0627, 1.3012).
calibration("night", 1.2571, 0.0914).
calibration("person", 0.96, -0.3833).
fitted_threshold("indoor", 0.4068).
fitted_threshold("outdoor", 0.4068).
fitted_threshold("water", 0.4068).
fitted_threshold("river", 0.4068).
fitted_threshold("sea", 0.4068).
fitted_threshold("beach", 0.4068).
fitted_threshold("sky", 0.4068).
fitted_threshold("sunset", 0.4068).
fitted_threshold("night", 0.4068).
fitted_threshold("person", 0.4068).
fitted_absent("indoor", 0.01).
fitted_absent("outdoor", 0.01).
fitted_absent("water", 0.01).
fitted_absent("river", 0.01).
fitted_absent("sea", 0.01).
fitted_absent("beach", 0.009).
fitted_absent("sky", 0.01).
fitted_absent("sunset", 0.009).
fitted_absent("night", 0.01).
fitted_absent("person", 0.01).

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
column_order(1, ["indoor", "outdoor", "water", "river", "sea", "beach", "sky", "sunset", "night", "person"]).
mining_note(1, "Mined from 400 rows: rules with no exception that should hold on new rows too.").
fit_note(1, "The weights were fitted on 400 rows of held-out scores.").
mined_rule(["exactly_one",["indoor","outdoor"]], ["support", 400, "exceptions", 0, "p", 2.1e-45, "about", "outdoor"]).
mined_rule(["exclusive",["river","sea"]], ["support", 122, "exceptions", 0, "p", 1.2e-12, "about", "water"]).
mined_rule(["exclusive",["sunset","night"]], ["support", 113, "exceptions", 0, "p", 0.00013, "about", "sunset"]).
mined_rule(["implies","beach","sea"], ["support", 38, "exceptions", 0, "p", 3.4e-35, "about", "sea"]).
mined_rule(["implies","river","water"], ["support", 55, "exceptions", 0, "p", 5.3e-28, "about", "water"]).
mined_rule(["implies","sea","water"], ["support", 67, "exceptions", 0, "p", 3.9e-35, "about", "water"]).
mined_rule(["implies","sky","outdoor"], ["support", 170, "exceptions", 0, "p", 9e-46, "about", "outdoor"]).
mined_rule(["implies","sunset","sky"], ["support", 45, "exceptions", 0, "p", 4.1e-19, "about", "sky"]).
mined_rule(["implies","water","outdoor"], ["support", 147, "exceptions", 0, "p", 3.2e-37, "about", "outdoor"]).
mined_rule([0.08951965065502,"at_least",4,"all_labels"], ["support", 127, "exceptions", 273, "p", 0.0018]).
mined_rule([0.10791366906475,"at_least",3,"all_labels"], ["support", 211, "exceptions", 189, "p", 0.0018]).
mined_rule([0.12634408602151,"at_least",2,"all_labels"], ["support", 338, "exceptions", 62, "p", 0.0018]).
mined_rule([0.3071104387292,"at_least",5,"all_labels"], ["support", 69, "exceptions", 331, "p", 0.0018]).
mined_rule([0.5766,"implies","indoor","person"], ["support", 87, "exceptions", 52, "p", 4e-08, "about", "indoor"]).
mined_rule([0.63237518910741,"at_most",5,"all_labels"], ["support", 381, "exceptions", 19, "p", 0.0018]).
mined_rule([0.757,"at_least",7,"all_labels"], ["support", 2, "exceptions", 398, "p", 0.0018]).
fitted_for(["exactly_one",["indoor","outdoor"]]).
fitted_for(["exclusive",["river","sea"]]).
fitted_for(["exclusive",["sunset","night"]]).
fitted_for(["implies","beach","sea"]).
fitted_for(["implies","river","water"]).
fitted_for(["implies","sea","water"]).
fitted_for(["implies","sky","outdoor"]).
fitted_for(["implies","sunset","sky"]).
fitted_for(["implies","water","outdoor"]).
fitted_for([0.08951965065502,"at_least",4,"all_labels"]).
fitted_for([0.10791366906475,"at_least",3,"all_labels"]).
fitted_for([0.12634408602151,"at_least",2,"all_labels"]).
fitted_for([0.3071104387292,"at_least",5,"all_labels"]).
fitted_for([0.5766,"implies","indoor","person"]).
fitted_for([0.63237518910741,"at_most",5,"all_labels"]).
fitted_for([0.757,"at_least",7,"all_labels"]).
written_lines(["29b6a200", "2c26b432", "3e7c3ed2", "47fd4050", "53459f6f", "573cd8ea", "68522a03"]).
written_lines(["6d70e69e", "73cc88e2", "8202ee5d", "8d898434", "a24ad5d3", "a4d49d80", "ad2ff4ec"]).
written_lines(["be74703a", "c0272311", "c54bff20", "d723ca0c", "e39906d5", "ea325edb"]).

file_digest("bb5f74e40f16b914").
