"""One source into one target, with no plan in between. Each is a table or a file."""

import os
from contextlib import ExitStack
from functools import partial

import duckdb

from airflow_flowopt.engines.duckdb.session import Session, cause_of
from airflow_flowopt.engines.duckdb.writing import write
from airflow_flowopt.engines.postgres import moves
from airflow_flowopt.engines.postgres.download import download
from airflow_flowopt.model import operations as op
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.files import write_format
from airflow_flowopt.model.flow import FlowSpec, Step
from airflow_flowopt.model.plan import Shape
from airflow_flowopt.runtime.catalog import DataCatalog
from airflow_flowopt.runtime.cleaning.presence import at_work
from airflow_flowopt.runtime.files import StagedFile, stamp
from airflow_flowopt.runtime.host import Host
from airflow_flowopt.runtime.locations import is_local
from airflow_flowopt.runtime.program import Program
from airflow_flowopt.runtime.segment import Attempt, open_session, scratch_folder
from airflow_flowopt.runtime.store import folder_name
from airflow_flowopt.runtime.tables.writer import TableWriter


def move(
    source: op.Read | op.ReadTable,
    target: op.Write | op.WriteTable,
    host: Host,
    attempt: Attempt,
    task_id: str,
) -> int:
    """Counts the rows. They appear whole or not at all, and once however often it is tried."""
    reading, writing = Step("source", source), Step("target", target, ("source",))
    program = Program(Shape(FlowSpec(task_id, (reading, writing)), ()), {}, os.sep)
    task = attempt.run / folder_name(task_id)
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        session = stack.enter_context(
            open_session(program, scratch, attempt.now, attempt.limits, host)
        )
        catalog = DataCatalog(program, session, host)
        catalog.here = [reading.name]
        stack.callback(catalog.databases.release)
        try:
            if isinstance(target, op.WriteTable):
                folder = task / attempt.task_clearing
                writer = TableWriter(catalog, session, host, attempt.run, folder)
                return _to_table(reading, writing, catalog, writer, session)
            staged = StagedFile(catalog.location(target), scratch)
            stack.callback(staged.discard)
            stack.enter_context(at_work(task, scratch))(staged.path)
            rows = _to_file(reading, target, staged.path, catalog, session)
            staged.publish()
            return rows
        except duckdb.Error as error:
            raise FlowError(host.redact(cause_of(error))) from None


def _to_file(
    reading: Step, target: op.Write, path: str, catalog: DataCatalog, session: Session
) -> int:
    format = write_format(catalog.text(target.path), target.options)
    catalog.source(reading)
    if isinstance(read := reading.operation, op.ReadTable):
        server, source = catalog.databases.server(read.conn_id), catalog.databases.source(reading)
        return moves.table_to_file(server, source, path, format, target.options, session)
    scan = catalog.sources[reading.name].scan
    rows = write(session.connection, scan.sql, scan.schema, path, format, target.options)
    _refuse_change(catalog, reading)
    return rows


def _to_table(
    reading: Step, writing: Step, catalog: DataCatalog, writer: TableWriter, session: Session
) -> int:
    if (rows := writer.earlier(writing)) is not None:
        return rows
    catalog.source(reading)
    if not isinstance(read := reading.operation, op.ReadTable):
        query = catalog.sources[reading.name].scan.sql
        return writer.stream(writing, query, partial(_refuse_change, catalog, reading))
    server, source = catalog.databases.server(read.conn_id), catalog.databases.source(reading)
    write, target = writer.rendered(writing), writer.target(writing, source.schema)
    if not moves.can_pipe(source, write, target):
        return writer.stream(writing, download(server, source.sql, source.schema, session).sql)
    return writer.publish(
        writing, "", lambda line: moves.pipe(server, source, line, write, target, session)
    )


def _refuse_change(catalog: DataCatalog, reading: Step) -> None:
    """A local file is read in place, perhaps more than once."""
    source = catalog.sources[reading.name]
    if is_local(source.files[0]) and stamp(source.files) != source.stamp:
        raise FlowError("The source file changed while it was being read.")
