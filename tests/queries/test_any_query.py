"""Whatever DuckDB accepts gives DuckDB's answer, split or whole."""

import os

import pytest

IN_ORDER = [
    "FROM t",
    "FROM t SELECT id, z WHERE x >= 0;",
    "select id, x + 1, -x, s || 'a', twice(x), X, id from t -- a comment",
    "select /* ; */ id a, a + 1 b, b * z from t where b > 3",
    "select * exclude (s) replace (x + 1 as x) rename (k as key) from t",
    "select columns('^i|x') from t where ok",
    "select r.b, w.r.a, to_json(r) from (select {'a': x, 'b': twice(k)} r from t) w",
    "select #2, t from t",
    "select id from t where id in (8, 7, 6, 5, 4, 3, 20, 21) order by z desc, id",
    "select id, {'a': x, 'b': twice(k)} r, to_json(struct_pack(x)) from t",
    "select id, {'a': x, 'b': twice(k)}.b, [x, k][1], s[1:1], day + interval 1 day from t",
    "select id, list_transform([x, k], lambda n: twice(n)) from t",
    "select id, s.upper(), x.twice(), twice(n := k), try(share(x)) from t",
    "select id, case when x <> 0 then share(x) end, if(x = 0, 0, share(x)) from t",
    "select id, coalesce(case when x = 0 then 0 end, share(x)) from t",
    "select id, cast(s as int) from t where ok",
    "select i from (select cast(s as int) i, ok, z from t) where ok and z > 0",
    "select * from (select share(x) r, x from t) where x <> 0",
    "select id from t where x <> 0 and share(x) > 2",
    "select id from t where x = 0 or share(x) > 2",
    "select twice(x) y from t where y > 0",
    "select id, row_number() over () n, sum(z) over (order by id) from t order by id",
    "select id, z from t qualify row_number() over (partition by k order by id) = 1 order by 1",
    "select distinct on (k) k, id from t order by k, id",
    "select x as id from t order by id, t.id limit 5",
    "select id from t order by id limit 3 offset 2",
    "select id from t order by id limit 50%",
    "select k, sum(x) x, list(id order by id) from t group by k having sum(x) > 0 order by x, k",
    "select k, count(*), grouping(k) from t group by rollup (k) order by all",
    "select k, ok, max(z) from t group by grouping sets ((k), (ok)) order by all",
    "select upper(s) collate nocase c from t where z > 0 order by c, id",
    "select name, unnest(l) from v",
    "select NAME, k from v where twice(k) > 2",
    "select 1 a, 2 a, 'b' as \"a b\", null n",
    "select twice(4), current_date > date '2020-01-01'",
    "values (1, 'a'), (2, 'b')",
    "select twice(n) from (values (1), (2)) w(n)",
    "select twice(range) from range(3)",
    "select * from read_csv('plain.csv')",
    "select twice(a) from 'plain.csv'",
    "describe t",
    "describe select id, z from t",
    "select column_name, min, count from (summarize t)",
    "with recursive r(n) as (select 1 union all select twice(n)::int from r where n < 9) from r",
    "select t.id, v.name from t positional join v",
    "pivot (select ok, k, z from t) on ok using max(z) group by k order by k",
    "pivot (select ok, k, twice(z) w from t) on ok in (true) using max(w) order by k",
]
IN_ANY_ORDER = [
    "unpivot (select id, x, z from t) on x, z",
    "select * from t join u using (k)",
    "select * from t full join v using (k)",
    "select * from t right join v using (k) where name is not null",
    "select * from t natural join u",
    "select * from t, u, v where t.k = u.k and u.k = v.k and z > 0",
    "select t.id, u.id from t cross join u where t.id < u.id",
    "select t.id, y from t left join u on t.k = u.k and y > 0 and x > 0",
    "select t.id, twice(u.k), c from t left join (select *, 1 c from u) u on twice(u.k) = t.id",
    "select t.id, u.id from t join u on cast(t.s as int) = u.id where ok",
    "select t.id, u.id from u left join t on t.s = u.id where ok",
    "select t.id, u.id from t asof join u on t.id >= u.id",
    "select id, n from t, lateral (select twice(x) + 1 n)",
    "select name, n from v, unnest(l) w(n)",
    "select id from t where exists (from u where u.k = t.k) and z > (select min(y) from u)",
    "select id from t anti join u using (k)",
    "with c as (select id, k, z from t where z > 0) from c a join c b using (k)",
    "with t as (select id, z from t where ok) from t",
    "with c as materialized (select twice(x) w from t) select w, count(*) from c group by cube (w)",
    "select k from t intersect select k from u",
    "select k, z from t union all by name select y, k from u",
    "select k from t where z > 0 union select k from u union all select 9",
    "from (select cast(s as int) i, ok from t union all select id, true from u) where ok",
    "from (select ok, sum(cast(s as int)) from t where z <> 1 group by ok) where ok",
    "select count(*), geomean(id), twice(max(x)) from t where z > 0",
    "select count(*) from t where false",
    "select count(*) from query_table('t')",
    "select count(random()), max(z) from t",
]


@pytest.mark.parametrize("query", [*IN_ORDER, *IN_ANY_ORDER])
def test_a_query_gives_duckdbs_answer(oracle, query):
    (oracle.here.folder / "plain.csv").write_text("a,b\n1,x\n2,y\n")
    ways = [{"costly": True}, {"costly": False, "disabled_rules": ["split_queries"]}]
    if "FLOWOPT_QUERY_SEEDS" in os.environ or "pivot" in query:
        ways += [{"costly": False}, {"costly": True, "optimize": False}]
    for way in ways:
        oracle.check(query, ordered=query in IN_ORDER, **way)
