"""Builds an .xlsx file from a sheet's XML, for what a library would not write."""

import io
import zipfile

MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml"
PARTS = {
    "[Content_Types].xml": f"""<Types><Override PartName="/xl/workbook.xml" ContentType="{TYPE}.sheet.main+xml"/>
        <Override PartName="/xl/strings.xml" ContentType="{TYPE}.sharedStrings+xml"/></Types>""",
    "xl/workbook.xml": f"""<workbook {MAIN} xmlns:r="{RELATIONS}">
        <sheets><sheet name="Data" sheetId="1" r:id="a"/></sheets></workbook>""",
    "xl/_rels/workbook.xml.rels": f"""<Relationships>
        <Relationship Id="a" Type="{RELATIONS}/worksheet" Target="sheet.xml"/></Relationships>""",
    "xl/styles.xml": f"""<styleSheet {MAIN}><numFmts><numFmt numFmtId="164" formatCode="000"/></numFmts>
        <cellXfs><xf numFmtId="0"/><xf numFmtId="14"/><xf numFmtId="164"/><xf numFmtId="46"/></cellXfs></styleSheet>""",
}


def workbook_of(rows: bytes, strings=(), prolog=b"") -> bytes:
    """The sheet declares the size A1, as some programs' do whatever it holds."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in PARTS.items():
            archive.writestr(name, content)
        archive.writestr("xl/strings.xml", f"<sst {MAIN}>{''.join(f'<si><t>{s}</t></si>' for s in strings)}</sst>")
        start = f'<worksheet {MAIN}><dimension ref="A1"/><sheetData>'.encode()
        archive.writestr("xl/sheet.xml", prolog + start + rows + b"</sheetData></worksheet>")
    return file.getvalue()
