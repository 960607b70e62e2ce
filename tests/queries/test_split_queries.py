"""What splitting a query spares a costly function, and what a whole query reads."""

import pytest

from airflow_flowopt import udf

SEEN = []


@pytest.fixture(autouse=True)
def _forget_calls():
    SEEN.clear()


@udf(pure=True, cost=0.01)
def score(id: int) -> int:
    SEEN.append(id)
    return id * 10


def scored(here, query, **settings):
    flow = here.flow(**settings)
    ids = list(range(100))
    posts = here.table(flow, "posts", id=ids, topic=[n % 50 for n in ids])
    topics = here.table(flow, "topics", topic=[7], name=["L'Aquila"])
    if "score(" not in query:
        posts = posts.derive(s=score)
    return flow.sql(query, posts=posts, topics=topics).hint(name="report")


@pytest.mark.parametrize(
    "query",
    [
        "select id, s from posts where s > 0 and topic = 7",
        "select id, score(id) from posts where score(id) > 0 and topic = 7",
        "select id, s from posts p join topics t on p.topic = t.topic",
        "select id, s from posts, topics where posts.topic = topics.topic",
        "select id, s from posts semi join topics using (topic)",
        "select id, s from topics left join posts using (topic)",
        "with a as (select *, score(id) s from posts) select id, s from a natural join topics",
        "with a as (from posts where topic = 7) select a.id, b.s from a join a b using (id)",
        "select id, max(s) from posts group by id, topic having topic = 7",
        "from (select distinct id, s from posts) where id in (7, 57)",
        "select id, s from posts where id = 7 union all select id, s from posts where id = 57",
        "select id, s from posts order by topic <> 7, id limit 2",
        "with a as (from posts where topic = 7) select distinct on (id) id, s from a",
    ],
)
def test_a_function_gets_only_the_rows_that_the_query_keeps(here, query):
    assert sorted(here.result(scored(here, query))) == [(7, 70), (57, 570)]
    assert sorted(SEEN) == [7, 57]


def test_the_plan_names_the_parts(here):
    rows = scored(here, "select score(id) from posts join topics using (topic) where id > 9")
    rows.write("out.parquet")
    order = here.explain(rows.flow)["order"]
    assert [name for name in order if name.startswith(("report", "score"))] == [
        "report.where",
        "report.join",
        "score",
        "report",
    ]


def test_splitting_can_be_turned_off(here):
    rows = scored(here, "select s from posts where id = 7", disabled_rules=["split_queries"])
    assert here.result(rows) == [(70,)]
    assert len(SEEN) == 100


def test_a_query_without_a_costly_step_is_left_to_duckdb(here):
    flow = here.flow()
    flow.sql("select n from t where n > 1", t=here.table(flow, n=[1, 2])).write("out.parquet")
    assert here.explain(flow)["order"] == ["read_input", "sql", "write_out"]


def test_explain_says_why_a_query_runs_whole(here):
    rows = scored(here, "select id, s from posts where topic in (select topic from topics)")
    rows.filter("id > 9").write("out.parquet")
    assert "runs whole, as it has a subquery in an expression" in here.reasons(
        rows.flow, "filter_id"
    )


@pytest.mark.parametrize("source", ["posts", "(select distinct on (id) * from posts)"])
def test_templates_stay_values(here, source):
    query = f"""select s, 'it''s {{{{ params.text }}}}' from {source} join topics using (topic)
        where name = '{{{{ params['city'] }}}}' and id > {{{{ params.n }}}} - 1
        and date '{{{{ ds }}}}' > date '2000-01-01' order by s limit {{{{ params.n }}}}"""
    params = {"city": "L'Aquila", "n": 1, "text": "{{ 1 + 1 }}'"}
    rows = scored(here, query, params=params)
    assert here.both_ways(rows) == [(70, "it's {{ 1 + 1 }}'")]
    assert "report.limit" in here.explain(rows.flow)["order"]


def test_a_query_may_be_a_file(here):
    path = here.folder / "report.sql"
    path.write_text("-- it's a report\nselect score(n) from t;\n-- the end\n")
    flow = here.flow()
    assert here.result(flow.sql(path, t=here.table(flow, n=[2]))) == [(20,)]


@pytest.mark.parametrize(
    "query",
    [
        "from t",
        "select count(*) from (select distinct * from t)",
        "select to_json(t) from t",
        "select to_json(w) from (from t) w",
        "with c as (from t) select count(distinct c) from c",
        "with c(a, b, c) as (from t) select c from c",
        "select c from (from t) w(a, b, c)",
        "select c from t w(a, b, c)",
        "select w.* from t w",
        "select #3 from t",
        "select max(columns('^d')) from t",
        "select count(t.*) from t",
        "select count(*) from (from t except select 4, 1, 10, '12', true, date '2024-01-03', 20)",
        "select count(*) from (table t union table t)",
        "select count(*) from t natural join u",
        "select count(*) from t join u using (k)",
        'select s.upper(), "DAY".year() from t',
        "select count(*) from (from t order by all desc limit 1) where id = 8",
        "select id from t where (4, 1, 10, '12', true, date '2024-01-03', 20) in (from t)",
        "select day + interval (x) day from t",
        "select count(*) from (describe t)",
        "select y: x from t",
        "select x[1] from (select s, [k] x from t)",
    ],
)
def test_a_whole_query_is_given_every_column_that_it_needs(oracle, query):
    oracle.check(query, costly=False)
